"""The decode step as serving engines call it: `selective_state_update` with its keywords."""
