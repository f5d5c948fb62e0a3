# Kahneman-Tversky optimisation, over replies that are labelled as desirable or not.
name: kto
