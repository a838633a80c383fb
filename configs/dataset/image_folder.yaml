# A folder of class subfolders
_target_: framework.data.ImageFolder
root: ???
