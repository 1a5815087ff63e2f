"""An embedding that is also the head."""

from tests.checking.catalogue.communication import line, own_rows, shard_fully, sum_gradients
from tests.checking.catalogue.models import GPT, against, make_pair, plain_step, text
from tests.checking.catalogue.registry import bug
from tests.checking.catalogue.stages import keep_stage, pipeline_step


@bug("tied", "embed", "head")
def tied_gradients_not_summed(planted, dtype, device):
    """The first and last stages each keep the gradient of their own use of the weight."""
    model, reference = make_pair(GPT, dtype, device, tied=True)
    keep_stage(model)

    def step(model, batch):
        loss = pipeline_step(model, batch)
        if not planted:
            sum_gradients([(model.embed or model.head).weight])
        return loss

    return against(reference, step, model, text(device))


@bug("tied", "embed", "head")
def untied_by_loading(planted, dtype, device):
    """Loading with `assign=True` gives each of the two names a parameter of its own."""
    model, reference = make_pair(GPT, dtype, device, tied=True)
    checkpoint = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    model.load_state_dict(checkpoint, assign=True)
    if not planted:
        model.head.weight = model.embed.weight
    return against(reference, plain_step, shard_fully(model, line(device)), own_rows(text(device)))
