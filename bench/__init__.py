"""The `elukit-bench` command: speed, accuracy and training studies. `cli` defines the commands."""
