"""The suites of `subgd validate`. Each module has `run(study)`, which returns a Report."""
