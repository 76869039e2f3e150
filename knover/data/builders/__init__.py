"""From a dialogue to a record, within its budgets: one module for each way that models expect it."""
