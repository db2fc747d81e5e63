"""The policies again, in NumPy, on a float64 model that evicts by masking.

It knows a variant only by its queries, keys and values, which other tests pin to the papers.
"""

import jax
import numpy as np

from kvlab.model.weights import named_arrays

HORIZON, EPSILON, SEED = 6, 0.01, 7


def softmax(x):
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def pool(x, size, combine):
    padded = np.pad(x, size // 2)
    return np.array([combine(padded[i : i + size]) for i in range(len(x))])


@jax.jit
def project(layer, x, positions):
    x, positions = x[None], positions[None]
    return layer.queries(x, positions)[0], *(
        y[0] for y in layer.expand(layer.compress(x, positions), positions)
    )


class Layer:
    """Remembers every token, and for each group of heads the list of those that are kept."""

    def __init__(self, attention, groups):
        self.attention, self.heads = attention, attention.config.num_heads
        self.inputs, self.kept = np.zeros((64, 40), np.float32), [[] for _ in range(groups)]
        self.mass, self.bias = np.zeros((2, groups, 64))
        self.mixture = np.tile(np.eye(64), (groups, 1, 1))  # each token's slot, as a mean of tokens

    def heads_of(self, group):
        size = self.heads // len(self.kept)
        return range(group * size, (group + 1) * size)

    def attend(self, x, now, by_slot):
        self.inputs[now], positions = x, np.arange(64)
        for kept in self.kept:
            kept.append(now)
        if by_slot:
            positions[self.kept[0]] = np.arange(len(self.kept[0]))
        self.q, k, v = map(np.float64, project(self.attention, self.inputs, positions))
        k, v = (np.repeat(y, self.heads // y.shape[1], axis=1) for y in (k, v))
        mixture = np.repeat(self.mixture, self.heads // len(self.kept), axis=0)
        self.k, self.v = ((mixture @ y.swapaxes(0, 1)).swapaxes(0, 1) for y in (k, v))
        out = []
        for group, kept in enumerate(self.kept):
            for head in self.heads_of(group):
                weights = self.weights(head, now, kept)
                self.mass[group, kept] += weights
                out.append(weights @ self.v[kept, head])
        return np.concatenate(out)

    def weights(self, head, query, tokens):
        sinks = self.attention.learned_sinks
        sink = -np.inf if sinks is None else np.asarray(sinks)[head]
        return softmax(np.append(self.logits(head, query, tokens), sink))[:-1]

    def logits(self, head, query, tokens):
        bias = self.bias[head * len(self.kept) // self.heads, tokens]
        return self.attention.scale * self.k[tokens, head] @ self.q[query, head] + bias


def streaming(layer, group, now, run):
    return np.array(layer.kept[group], float)


def h2o(layer, group, now, run):
    return layer.mass[group, layer.kept[group]]


def snapkv(layer, group, now, run):
    kept, window = layer.kept[group], run.window
    votes = [
        layer.weights(head, query, [t for t in kept if t <= query])[: len(kept) - window]
        for head in layer.heads_of(group)
        for query in range(now - window, now)
    ]
    return np.pad(pool(np.mean(votes, axis=0), 5, np.mean), (0, window))


def rkv(layer, group, now, run):
    kept, window, heads = layer.kept[group], run.window, layer.heads_of(group)
    logits = [[layer.logits(h, q, kept[:-window]) for q in range(now - window, now)] for h in heads]
    importance = np.pad(pool(softmax(np.max(logits, axis=0)).mean(axis=0), 7, np.max), (0, window))
    redundancy = []
    for head in heads:
        unit = layer.k[kept, head] / np.linalg.norm(layer.k[kept, head], axis=1, keepdims=True)
        cosines = unit @ unit.T
        np.fill_diagonal(cosines, 0)
        for row in cosines:
            row[np.flatnonzero(row > 0.5)[-1:]] = 0
        redundancy.append(softmax(cosines.mean(axis=0)))
    return 0.1 * importance - 0.9 * np.mean(redundancy, axis=0)


def tova(layer, group, now, run):
    kept = layer.kept[group]
    return np.mean([layer.weights(h, now - 1, kept) for h in range(layer.heads)], axis=0)


def keydiff(layer, group, now, run):
    cosines = []
    for head in layer.heads_of(group):
        keys = layer.k[layer.kept[group], head]
        unit = keys / np.linalg.norm(keys, axis=1, keepdims=True)
        cosines.append(unit @ unit.mean(axis=0) / np.linalg.norm(unit.mean(axis=0)))
    return -np.mean(cosines, axis=0)


def expected_attention(layer, group, now, run):
    """It knows nothing of RoPE: every query so far is computed again at each future position."""
    future = [np.full(64, now + ahead) for ahead in range(HORIZON)]
    moved = [np.float64(project(layer.attention, layer.inputs, at)[0]) for at in future]
    queries, kept, scores = np.mean(moved, axis=0)[4:now], layer.kept[group][4:], []
    for head in layer.heads_of(group):
        logits = layer.attention.scale * queries[:, head] @ layer.k[kept, head].T
        attention = softmax(logits.mean(axis=0) + logits.var(axis=0) / 2)
        scores.append((attention + EPSILON) * np.linalg.norm(layer.v[kept, head], axis=1))
    return np.pad(np.mean(scores, axis=0), (4, 0))


@jax.jit
def draw(*counters):
    key = jax.random.key(SEED)
    for counter in counters:
        key = jax.random.fold_in(key, counter)
    return jax.random.uniform(key)


def random(layer, group, now, run):
    return [float(draw(run.layers.index(layer), group, now, t)) for t in layer.kept[group]]


def dynts(layer, group, now, run):
    return np.array([run.ratings[t] for t in layer.kept[group]])


class Run:
    """One row. It protects the `first` and the last `window` tokens, and evicts to `keep`."""

    def __init__(self, model, score, budget, first, window, keep, groups, rate=None, by_slot=False):
        self.__dict__.update(locals())
        self.w = {name: np.asarray(x, np.float64) for name, x in named_arrays(model).items()}
        self.layers = [Layer(block.attention, groups) for block in model.blocks]
        self.fed, self.ratings = [], []

    def feed(self, token):
        w, x = self.w, self.w["embedding"][token]

        def norm(x, name):
            return w[f"{name}.gain"] * x / np.sqrt(np.mean(x * x) + 1e-6)

        for index, layer in enumerate(self.layers):
            block = f"blocks.{index}."
            heads = layer.attend(norm(x, block + "attention_norm"), len(self.fed), self.by_slot)
            x = x + heads @ w[block + "attention.output.kernel"]
            y = norm(x, block + "mlp_norm") @ w[block + "mlp.up.kernel"]
            y = 0.5 * y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            x = x + y @ w[block + "mlp.down.kernel"]
        self.fed.append(token)
        self.ratings.append(self.rate(norm(x, "final_norm"), self.fed) if self.rate else 0)
        return w["embedding"] @ norm(x, "final_norm")

    def make_room(self):
        now = len(self.fed)
        for layer in self.layers:
            for group, kept in enumerate(layer.kept):
                if len(kept) >= self.budget:
                    scores = dict(zip(kept, self.score(layer, group, now, self), strict=True))
                    safe = {t for t in kept if t < self.first or t >= now - self.window}
                    best = sorted(kept, key=lambda t: (t in safe, scores[t], t), reverse=True)
                    keep = self.keep(kept, safe, scores) if callable(self.keep) else self.keep
                    layer.kept[group] = sorted(best[:keep])
                    self.rewrite(layer, group, best[keep:])

    def rewrite(self, layer, group, evicted):
        pass

    def follow(self, tokens, prompt_length, chunk=None):
        """The logits after the prompt and after each later token."""
        logits = []
        for index, token in enumerate(tokens):
            if index >= prompt_length or (chunk and index % chunk == 0):
                self.make_room()
            logits.append(self.feed(token))
        return np.array(logits[prompt_length - 1 :])
