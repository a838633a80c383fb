_target_: framework.models.MLP
hidden: [16]
