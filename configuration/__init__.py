"""One config class a family: stock's, plus validation."""
