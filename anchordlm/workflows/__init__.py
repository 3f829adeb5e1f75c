"""What the commands do. Only this layer sees a whole recipe."""
