"""PLATO-KAG (Huang and others, 2021): a selector of knowledge and a generator, trained together without labels."""
