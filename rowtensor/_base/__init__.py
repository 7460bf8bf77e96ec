"""What every other folder needs: checks of arguments, dtypes, memory and threads."""
