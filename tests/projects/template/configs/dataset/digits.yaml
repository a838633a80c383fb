_target_: framework.data.Digits
