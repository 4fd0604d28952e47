"""The decoder that runs every native family, and how it is assembled and split over ranks."""
