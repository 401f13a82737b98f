"""Environment variables for runs that are not real training."""

# Holds the trial's scratch folder, and so marks every process of that trial.
TRIAL_VARIABLE = "DLPROF_TRIAL"
# These keep experiment trackers from logging the run.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
