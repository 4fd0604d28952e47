"""A chat's next turn: sampling it so that its reasoning and calls can be read, and reading them."""
