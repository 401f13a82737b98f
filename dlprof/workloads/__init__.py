"""One small driver per kind of experiment: it asks the supervisor for trials."""
