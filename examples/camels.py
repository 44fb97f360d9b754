"""CAMELS-US basins as regression tasks. The reader is `subgd_fast.validation.rivers`."""

from subgd_fast.validation.rivers import exponential_averages, read_basin, read_basins, read_forcing

__all__ = ["exponential_averages", "read_basin", "read_basins", "read_forcing"]
