"""The room model: site parameters, schedule simulation and calibration of end times."""
