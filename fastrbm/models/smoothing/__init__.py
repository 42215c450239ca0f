"""The missing cells of a `Recurrent` model's sequences, given the frames before and after."""
