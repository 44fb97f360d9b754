"""The experiments of Gauch et al. (2022). Each module has `run(study)`, which returns a Report."""
