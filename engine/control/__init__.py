"""What stands behind `Engine`: starting requests, holding them back, and changing the weights and adapters."""
