"""Many tasks at once: finetune, adapt and tune, and the engines under them."""
