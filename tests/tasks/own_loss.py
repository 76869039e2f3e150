"""A plugin whose task changes the loss, and reports a metric of its own."""

from knover.extend import TASKS, DialogGeneration, Term


@TASKS.register("Contrary")
class Contrary(DialogGeneration):
    """Turns the gradient around, so that training makes the model worse."""

    def loss(self, batch):
        terms = super().loss(batch)
        return terms | {"badness": Term(terms["lm_loss"].total, per="labels", weight=-2.0)}
