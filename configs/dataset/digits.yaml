# 1,797 handwritten digits of 8x8 pixels, inside the package
_target_: framework.data.Digits
