"""The container classes `Tree` and `Packed`, and the printing of trees."""
