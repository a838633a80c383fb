# Adds MLflow
mlflow: {_target_: framework.training.MLflow}
