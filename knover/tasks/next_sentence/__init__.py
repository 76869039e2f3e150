"""NextSentencePrediction: judging whether a reply fits its context, with NSPModel."""
