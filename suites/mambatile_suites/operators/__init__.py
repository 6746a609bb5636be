"""One folder for each operator. The registry finds its `OPERATOR` in `operator.py`."""
