# 70,000 images of clothes, 28x28 pixels: a 30 MB download
_target_: framework.data.FashionMNIST
