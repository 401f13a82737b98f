"""The code that runs inside the user's processes, to time a loader and look into its workers."""
