"""The .pdparams files of Knover's dygraph branch and of PaddleNLP."""
