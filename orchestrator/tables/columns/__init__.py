"""What the columns of a sheet mean, and how they become inputs and labels."""
