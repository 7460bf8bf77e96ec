"""Results for readers: lines for the terminal, and the tables, figures and charts of the manual."""
