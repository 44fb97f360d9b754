"""Triton kernels, imported as subgd_fast.triton. Each file holds kernels and their launches.

Arguments are trusted: subgd_fast/backends checks them. Every offset is 64-bit, and every sum has a
fixed order. Launch shapes are plain functions of sizes, because autotuning needs a driver.
"""
