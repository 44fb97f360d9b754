"""`FewShotRegressor`: from a table with a group column to predictions with intervals."""
