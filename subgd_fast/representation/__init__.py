"""One body for all tasks, and a linear head for each (Du, Hu, Kakade, Lee and Lei, 2020)."""
