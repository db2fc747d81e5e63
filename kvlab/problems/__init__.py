"""Files of problems with known answers, and the graders of responses to them."""
