"""Serialize results to NetCDF files that contain data and no executable code."""
