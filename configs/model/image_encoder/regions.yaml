# Precomputed region features
_target_: framework.models.RegionEncoder
