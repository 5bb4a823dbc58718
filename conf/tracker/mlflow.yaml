_target_: torchpolicy.trackers.MLflow
tracking_uri: null  # a server or database; null: MLFLOW_TRACKING_URI, or ./mlflow.db
experiment: null    # null: MLFLOW_EXPERIMENT_NAME, MLFLOW_EXPERIMENT_ID, or torchpolicy
name: null          # null: the name of the run's folder
tags: {}            # +tracker.tags.KEY=VALUE
timeout: 30         # seconds to wait for MLflow at the start and at the end
