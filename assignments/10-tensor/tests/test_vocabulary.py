import numpy as np
from splits import CONTEXT, WIDTH, in_both_precisions
from vocabulary_checks import check_embedding, check_head, split_table

from harness.checks import expect, on_ranks, random
from minitrain.parallel.vocabulary import SplitEmbedding


@on_ranks(2, 3, 1)
def test_the_embedding(comm):
    for vocabulary, slices in (12, comm.size), (23, 2 * comm.size):
        # Every token twice, in any order.
        tokens = random("tokens").permutation(2 * vocabulary).reshape(2, vocabulary) % vocabulary
        in_both_precisions(check_embedding, comm, slices, vocabulary, tokens)


@on_ranks(2, 3, 1)
def test_the_head(comm):
    for vocabulary, slices in (12, comm.size), (23, 2 * comm.size):
        in_both_precisions(check_head, comm, slices, vocabulary)


@on_ranks(2)
def test_a_token_outside_the_vocabulary_is_refused(comm):
    layer = SplitEmbedding(23, WIDTH)
    layer.weight = split_table(comm, 2, 23)
    layer.weight.data = np.ones(layer.weight.shape)
    for token in -1, 23, 1000:  # 23 has a row, of padding.
        try:
            layer.forward(np.array([[3, token]]), CONTEXT)
        except ValueError:
            continue
        likely = "there is no range check, or it counts the padding. Use token_ids with the whole vocabulary."
        expect(False, f"Token {token} was accepted, in a vocabulary of 23.", likely)
