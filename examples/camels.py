"""The CAMELS-US reader, for scripts that import it from here. It is `validation.rivers`."""

from subgd_fast.validation.rivers import exponential_averages, read_basin, read_basins, read_forcing

__all__ = ["exponential_averages", "read_basin", "read_basins", "read_forcing"]
