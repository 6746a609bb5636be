"""`hopper_gradients`: every gradient within a chunk in one kernel, in CuTe DSL. `kernel` has its plan.

Only `host` and `call` can be imported without CuTe DSL.
"""
