"""YAML files: ours, Axolotl's and MindSpore Transformers', translated into options."""
