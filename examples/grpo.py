"""GRPO in one process: the engine samples, optax trains, and the new weights go back with no file.

The demo model learns to mention a wombat in its reply, which it rarely does at first.

Usage: python examples/grpo.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from hybridserve import LLM, SamplingParams, load_model

WORDS, GROUP, REPLY, TEMPERATURE = ["otter", "heron", "lynx", "puffin"], 16, 4, 1.5


def reward(text):
    return float("wombat" in text)


def logprobs_of_replies(model, tokens):
    logits = model(tokens[:, :-1])[:, -REPLY:] / TEMPERATURE
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, -REPLY:, None], axis=-1)[..., 0]


@nnx.jit
def train_step(model, optimizer, tokens, sampled_logprobs, advantages):
    def loss(model):
        logprobs = logprobs_of_replies(model, tokens)
        ratio, advantage = jnp.exp(logprobs - sampled_logprobs), advantages[:, None]
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        return -gain.mean(), jnp.abs(logprobs - sampled_logprobs).max()

    gradients, gap = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return gap


def train(steps=60):
    """Yields each step's mean reward, and the largest gap between the engine's logprobs and the trainer's."""
    model = load_model("demo", dtype="float32")
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    params = SamplingParams(n=GROUP, temperature=TEMPERATURE, max_tokens=REPLY, ignore_eos=True, logprobs=0)
    with LLM("demo", dtype="float32", logprobs_mode="processed_logprobs") as llm:
        # Prompts of one length need no padding.
        prompts = jnp.array([llm.get_tokenizer().encode(f" {word}" * 3)[-3:] for word in WORDS])
        for _ in range(steps):
            outputs = llm.generate(prompts, params, use_tqdm=False)
            replies = [(output.prompt_token_ids, reply) for output in outputs for reply in output.outputs]
            tokens = np.array([prompt + reply.token_ids for prompt, reply in replies])
            sampled = [
                [each[t].logprob for t, each in zip(r.token_ids, r.logprobs, strict=True)] for _, r in replies
            ]
            rewards = np.reshape([reward(reply.text) for _, reply in replies], (len(WORDS), GROUP))
            advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)

            gap = train_step(model, optimizer, tokens, np.array(sampled), advantages.ravel())
            llm.update_weights(model)
            yield rewards.mean(), float(gap)


if __name__ == "__main__":
    for step, (mean_reward, gap) in enumerate(train(), 1):
        print(f"step {step:2}   reward {mean_reward:.2f}   logprobs differ by {gap:.1e}")
