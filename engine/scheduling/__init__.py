"""Which requests hold blocks, and what each step computes."""
