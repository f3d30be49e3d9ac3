"""cudnn_select inside other frameworks. Each module imports its own framework, and only that."""
