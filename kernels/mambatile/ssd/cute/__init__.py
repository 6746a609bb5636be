"""The scan's forward pass for Hopper, in CuTe DSL.

`backend`, `policy`, `schedule`, `config` and `call` are plain Python. `kernel` and the modules of its warps' roles
import CuTe DSL.
"""
