"""The decode step, `selective_state_update`."""
