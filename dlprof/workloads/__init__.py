"""One small driver per kind of experiment. Each asks the supervisor to run trials."""
