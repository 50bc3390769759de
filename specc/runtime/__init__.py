"""Running a bundle: schedules of segments and transfers, the executor and its backends."""
