# @package _global_
task_name: debug
loggers: null
