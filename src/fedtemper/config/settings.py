"""The schema of all flags, TOML files and keyword arguments.

None means that the value is chosen automatically.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedtemper.config.backbone import Finetune
from fedtemper.config.recipes import BUILT_IN_DATA
from fedtemper.config.types import (
    DEFAULT_ATTACKS,
    MIN_SIDE,
    AboveZeroToOne,
    AlgorithmName,
    Attacks,
    Columns,
    Device,
    Epsilon,
    Fingerprint,
    IterationCount,
    Layout,
    NonNegative,
    Norm,
    OperatingPoint,
    OptimizerName,
    Pattern,
    Positive,
    Precision,
    Prevalence,
    Radii,
    Schema,
    Size,
    Text,
    ThreadCount,
    Views,
    Window,
    ZeroToBelowOne,
    define_setting,
)


class DataSettings(Schema):
    """Data"""

    data: Text = define_setting("digits", "A built-in set, a directory, a manifest, a table or an .npz file.")
    data_dir: Text | None = define_setting(
        None, "Directory with a manifest's images or a built-in set's files."
    )
    validation: ZeroToBelowOne | None = define_setting(
        None,
        "Fraction of the training images to calibrate on, if the data has no such split (default: 4 to 20%).",
    )
    test_fraction: ZeroToBelowOne = define_setting(
        0.2, "Fraction of the images to test on, if the data has no test split."
    )
    folds: Annotated[int, Field(ge=2, le=100)] | None = define_setting(
        None, "Take the metrics from this many folds of all patients, and train the model on all."
    )
    fold: PositiveInt | None = define_setting(None, "Of --folds, run only this one (from 1).")
    train_samples: PositiveInt | None = define_setting(
        None, "Train on a stratified sample of this many images."
    )
    image_size: Size | None = define_setting(None, "Resize to SIDE or HEIGHTxWIDTH.")
    max_side: Annotated[int, Field(ge=MIN_SIDE)] | None = define_setting(
        None,
        "Without --image-size, shrink to this longer side (default: 128 if above 224; timm models: 224 or "
        "112).",
    )
    channels: Annotated[int, Field(gt=0, le=4096)] | None = define_setting(
        None, "Convert to grey (1) or colour (3)."
    )
    window: Window | None = define_setting(
        None, "LOW,HIGH: the values that become 0 and 1 in high-bit-depth images."
    )
    file_column: Text | None = define_setting(None, "Name or number of the column of file names.")
    label_column: Text | None = define_setting(
        None, "Name or number of the column of labels, or A,B,C of one-hot columns."
    )
    site_column: Text | None = define_setting(None, "Name or number of the column of sites, or none.")
    patient_column: Text | None = define_setting(None, "Name or number of the column of patients, or none.")
    split_column: Text | None = define_setting(
        None, "Name or number of the column that says train, val or test, or none."
    )
    subgroups: Columns | None = define_setting(
        None, "Columns to break the metrics down by, such as Sex,Scanner."
    )
    label_case: Literal["refuse", "merge", "keep"] = define_setting(
        "refuse",
        "For labels that differ only in case, punctuation or spelling; keep also allows seeming typos.",
    )
    positive_label: Text | None = define_setting(None, "Classify this one finding against the rest.")
    layout: Layout | None = define_setting(
        None,
        "Each level of directories, such as patient/class; or auto. Tables are then ignored.",
    )
    patients: bool | None = define_setting(
        None, "Keep each patient's images on one side of a split (default: yes)."
    )
    patient_pattern: Pattern | None = define_setting(
        None, "A regular expression whose first group, in a file's name, is the patient."
    )
    blank_patients: Literal["separate", "above"] | None = define_setting(
        None, "A missing patient ID is another person, or the one of the row above (default: ask)."
    )
    near_copies: bool | None = define_setting(
        None,
        "Keep re-saved, rescaled, mirrored and rotated copies in one split (default: yes, but for built-in "
        "sets).",
    )
    keep_masks: bool | None = define_setting(
        None, "Take files that look like segmentation masks for samples."
    )

    may_lack_classes: ClassVar[bool] = False  # as one site or one month may
    may_have_one_patient: ClassVar[bool] = False
    is_site: ClassVar[bool] = False

    @property
    def is_built_in(self) -> bool:
        return self.data in BUILT_IN_DATA

    @property
    def finds_near_copies(self) -> bool:
        return not self.is_built_in if self.near_copies is None else self.near_copies


class FederationSettings(Schema):
    """Federation"""

    rounds: IterationCount = define_setting(150, "Rounds of communication.")
    clients: PositiveInt = define_setting(5, "Simulated clients (by-site: one for each site).")
    partition: Literal["dirichlet", "iid", "one-class", "by-site"] = define_setting(
        "dirichlet", "How images are partitioned among clients."
    )
    beta: Positive = define_setting(
        0.1, "Dirichlet concentration of the non-IID label skew; smaller is more skewed."
    )
    partition_seed: NonNegativeInt | None = define_setting(None, "Seed of the partition, if not the run's.")
    scarce_clients: NonNegativeInt = define_setting(0, "How many clients are thinned.")
    scarce_fraction: AboveZeroToOne = define_setting(
        0.1, "Fraction of its images that a thinned client keeps."
    )
    participation: AboveZeroToOne = define_setting(1, "Fraction of the clients sampled each round.")
    sampling: Literal["all", "stratified"] = define_setting(
        "all", "stratified: clients train on equally many images and weigh the same."
    )
    only_client: NonNegativeInt | None = define_setting(None, "Train on this client's images alone (from 0).")
    pool_clients: bool = define_setting(False, "Train on all the clients' images in one place.")


class MethodSettings(Schema):
    """Method: what a client minimises"""

    method: Text = define_setting(
        "gear",
        "temper, gear, pgd, naivefat, trades, mart, calfat, smoothing, plain, or package.module:Class.",
    )
    norm: Norm = define_setting("linf", "The norm of the threat model.")
    epsilon: Epsilon = define_setting(8 / 255, "The attacker's radius on pixels in [0, 1], such as 8/255.")
    epsilon_warmup: ZeroToBelowOne = define_setting(
        0, "Fraction of the rounds over which epsilon rises from 0."
    )
    attack_steps: Annotated[int, Field(ge=0, le=10_000)] = define_setting(
        10, "Steps of the training attack; 0 for no adversary."
    )
    attack_step_size: Positive | None = define_setting(
        None, "Training attack's step, as a multiple of epsilon."
    )
    adaptive_attack: bool = define_setting(
        False, "Add attack steps when catastrophic overfitting is detected."
    )
    margin: NonNegative = define_setting(0.5, "GEAR's delta: the margin of a client's rarest class.")
    logit_scale: Positive | None = define_setting(
        None, "Factor on the logits in the loss (gear, calfat: 10)."
    )
    kl_weight: NonNegative | None = define_setting(
        None, "Weight of the KL term (trades and smoothing: 6, mart: 5)."
    )
    adversarial_share: AboveZeroToOne = define_setting(0.5, "naivefat: the share that is attacked.")
    share_of: Literal["batch", "clients"] = define_setting("batch", "naivefat: what that is a share of.")
    sigma: Positive = define_setting(0.25, "smoothing: the deviation of the noise, on pixels in [0, 1].")
    weight_decay: NonNegative = define_setting(0, "Adds this times the weights to the gradient.")
    norm_penalty: NonNegative = define_setting(0, "Adds this times the unsquared weight norm to the loss.")
    augment: Literal["none", "shift", "shift-flip"] = define_setting(
        "shift", "Augmentation of training images."
    )
    shift: ZeroToBelowOne = define_setting(1 / 8, "Largest shift, as a fraction of the image's side.")
    shift_fill: Literal["black", "reflection"] | None = define_setting(
        None, "What a shift uncovers (default: black; temper: reflection)."
    )
    views: Views | None = define_setting(
        None, "Test-time augmentation over 1, 2 or 4 mirrored or shifted views (temper with flips: 2)."
    )


class AggregatorSettings(Schema):
    """Aggregator: what a client sends and how the server steps"""

    aggregator: AlgorithmName = define_setting(
        "fedavg", "Client algorithm: one gradient a round (FedSGD), or local epochs."
    )
    secure_sum: bool | None = define_setting(
        None, "Secure aggregation: the server sees only the sum (default: real sites, and by-site)."
    )
    server_optimizer: OptimizerName | None = define_setting(
        None, "The server's step (gradient: muon; others: sgd, which is plain averaging)."
    )
    server_rate: Positive | None = define_setting(None, "The server's learning rate.")
    server_decay: NonNegative | None = define_setting(
        None, "muon: weight decay (default: more for small sets)."
    )
    round_images: PositiveInt | None = define_setting(
        None, "gradient: images in an average round, over all clients."
    )
    class_balance: ZeroToBelowOne | None = define_setting(
        None,
        "gradient: how far a client evens out its classes (default: 0.75 under a --combine rule, else 0).",
    )
    learning_rate: Positive = define_setting(0.01, "Rate of local SGD.")
    momentum: ZeroToBelowOne = define_setting(0.9, "Momentum of local SGD, reset each round.")
    batch_size: PositiveInt = define_setting(128, "Batch of local SGD.")
    local_epochs: Annotated[int, Field(gt=0, le=1000)] = define_setting(1, "Local epochs a round.")
    local_steps: IterationCount | None = define_setting(None, "Local steps a round, in place of epochs.")
    mu: NonNegative = define_setting(0.01, "fedprox: the pull towards the global weights.")


class SynthesisSettings(Schema):
    """Synthesis: GAN images at the client"""

    synthesis: Literal["none", "pooled", "ensemble", "repeat"] = define_setting(
        "none", "How synthetic images are used (repeat: real images again, as a control)."
    )
    synthesis_clients: Literal["scarce", "all"] = define_setting(
        "scarce", "Who synthesises; scarce is under half the size of a typical client."
    )
    synthetic_share: Annotated[Positive, Field(le=1000)] | None = define_setting(
        None, "Synthetic images in all, as a fraction of the real ones (default: top up to a typical client)."
    )
    gan_epochs: IterationCount | None = define_setting(
        None, "Epochs of GAN training (default: 100, more for few images)."
    )
    discriminator_start: bool = define_setting(True, "Start the dcgan model's trunk from the discriminators.")


class ModelSettings(Schema):
    """Model"""

    model: Text = define_setting(
        "cnn",
        "auto (a tempernet that suits the data), tempernet, tempernet-small, -grey, -medium, -large, "
        "-private, -ink, cnn, mcmahan, resnet18, dcgan, timm:NAME, or package.module:factory.",
    )
    finetune: Finetune | None = define_setting(
        None, "What the rounds train of a pretrained timm model, after its closed-form head (default: full)."
    )
    weights: Text | None = define_setting(
        None, "A .safetensors file with a timm model's pretrained weights, instead of the hub's."
    )
    depth: PositiveInt | None = define_setting(
        None, "Blocks or stages of that model to keep (default: chosen on validation images)."
    )
    distillation: NonNegative | None = define_setting(
        None, "lora, full: weight of the distance to the pretrained features (temper under attack: 1)."
    )
    init: Text | None = define_setting(None, "Start from the weights of this earlier run.")
    pretrained: bool | None = define_setting(
        None, "Take fine-tuning steps, which preserve the starting weights."
    )
    batch_norm: Literal["batch", "frozen", "group"] | None = define_setting(
        None, "BatchNorm layers use each batch's statistics, keep theirs, or become GroupNorm."
    )


class DecisionSettings(Schema):
    """Decision: from the network's scores to probabilities and a class"""

    task: Literal["multiclass", "ordinal"] | None = define_setting(
        None, "ordinal: the classes are grades, for the loss and for kappa (default: multiclass)."
    )
    class_order: Columns | None = define_setting(
        None, "ordinal: the classes from lowest to highest, unless they are numbers."
    )
    calibrate: bool = define_setting(
        False, "Choose the round and calibrate the probabilities on validation images."
    )
    operating_point: OperatingPoint = define_setting(
        "auto",
        "accuracy, balanced, sensitivity=0.95 or specificity=0.95 (auto: balanced if a class is rare).",
    )
    positive_class: Text | None = define_setting(
        None, "Of two classes, the one to detect (default: by their names, if those identify it)."
    )
    prevalence: Prevalence | None = define_setting(
        None, "For PPV and NPV (default: that of the test images)."
    )


class PoisoningSettings(Schema):
    """Poisoning: malicious clients, and Byzantine-robust aggregation"""

    poisoners: NonNegativeInt = define_setting(0, "How many simulated clients poison.")
    poison: Text = define_setting(
        "sign-flip",
        "sign-flip, label-flip, ipm, alie, backdoor, evasive, absent, or package.module:function.",
    )
    combine: Text = define_setting(
        "mean",
        "mean, clip, median, trimmed-mean, robust, or package.module:function. All but mean see each update.",
    )
    tolerate: NonNegativeInt | None = define_setting(
        None, "The maximum number of malicious clients for that rule (default: a fifth)."
    )


class PrivacySettings(Schema):
    """Differential privacy"""

    dp_epsilon: Annotated[Positive, Field(le=100)] | None = define_setting(
        None,
        "Train with DP-SGD at this DP epsilon, such as 3. It is not the attacker's --epsilon.",
    )
    dp_delta: Annotated[Positive, Field(ge=1e-12, lt=1)] | None = define_setting(
        None, "Its delta (default: 1e-5, or one over the number of patients or images if that is less)."
    )
    dp_seeded: bool = define_setting(
        False, "For research: take sampling and noise from the seed. This is NOT private."
    )


class ForecastSettings(Schema):
    """Forecast"""

    images: PositiveInt = define_setting(..., "Training images, or patients where those are known.")
    dp_epsilon: Annotated[Positive, Field(le=100)] = define_setting(..., "The DP epsilon.")
    dp_delta: Annotated[Positive, Field(ge=1e-12, lt=1)] | None = define_setting(None, "Its delta.")
    classes: Annotated[int, Field(ge=2)] = define_setting(2, "How many classes there are.")
    rounds: IterationCount = define_setting(150, "Rounds of communication.")
    round_images: PositiveInt | None = define_setting(None, "Images in an average round.")


class RunSettings(Schema):
    """Run"""

    recipe: Text = define_setting("temper", "A named set of defaults.")
    out: Text | None = define_setting(None, "The run directory (default: a new one under runs/).")
    seed: NonNegativeInt = define_setting(0, "Seed of everything random.")
    device: Device = define_setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: Precision = define_setting("auto", "Of the training passes; evaluation is always float32.")
    compile: bool | None = define_setting(
        None, "Compile the attack and the loss with torch.compile (default: no)."
    )
    workers: ThreadCount | None = define_setting(None, "Clients that train at the same time.")
    threads: ThreadCount | None = define_setting(None, "CPU threads of each worker.")
    deterministic: bool = define_setting(False, "On CUDA, use only repeatable convolution kernels.")
    eval_every: PositiveInt | None = define_setting(None, "Rounds between accuracy checks.")
    attacks: Attacks = define_setting(
        DEFAULT_ATTACKS, "Final attacks; also apgd, autoattack and package.module:function."
    )
    samples: PositiveInt = define_setting(1000, "Test images to attack.")
    tracker: Literal["tensorboard", "mlflow"] | None = define_setting(
        None, "Also log each round's metrics there."
    )
    report: bool | None = define_setting(None, "Write report.html at the end (default: yes).")
    show_images: bool | None = define_setting(None, "Put images in the report (default: public sets only).")


class Settings(
    RunSettings,
    PoisoningSettings,
    PrivacySettings,
    DecisionSettings,
    ModelSettings,
    SynthesisSettings,
    AggregatorSettings,
    MethodSettings,
    FederationSettings,
    DataSettings,
):
    """Everything that decides a run."""


class AttackSettings(Schema):
    """Evaluation"""

    norm: Norm | None = define_setting(None, "The norm of the threat model (default: the run's).")
    epsilon: Epsilon | None = define_setting(
        None, "The attacker's radius (default: the run's, or the data's)."
    )
    attacks: Attacks = define_setting(DEFAULT_ATTACKS, "Any of fgsm, bim, pgd, cw, triage, apgd, autoattack.")
    samples: PositiveInt = define_setting(1000, "Test images to attack.")
    operating_point: OperatingPoint | None = define_setting(
        None, "Overrides the run's; the values are as for `train`."
    )
    positive_class: Text | None = define_setting(
        None, "Of two classes, the one to detect (default: the run's)."
    )
    prevalence: Prevalence | None = define_setting(None, "For PPV and NPV (default: the run's).")
    split: Literal["test", "validation", "all"] = define_setting("test", "Which images to evaluate on.")
    seed: NonNegativeInt = define_setting(0, "Seed of the sample and of the attacks.")
    device: Device = define_setting("auto", "auto, cpu, cuda or cuda:N.")


class EvaluationSettings(AttackSettings, DataSettings):
    """Everything that decides an evaluation."""

    may_lack_classes = True
    may_have_one_patient = True


class CertifySettings(Schema):
    """Certification"""

    sigma: Positive | None = define_setting(None, "The deviation of the noise (default: the run's).")
    radii: Radii | None = define_setting(
        None, "The L2 radii to certify (default: 0, and 1, 2 and 3 times sigma)."
    )
    samples: PositiveInt = define_setting(500, "Test images to certify.")
    draws: PositiveInt = define_setting(10_000, "The maximum number of noise samples for an image.")
    alpha: Annotated[Positive, Field(lt=0.5)] = define_setting(
        0.001, "The chance that an image's certificate is wrong."
    )
    seed: NonNegativeInt = define_setting(0, "Seed of the sample and of the noise.")
    device: Device = define_setting("auto", "auto, cpu, cuda or cuda:N.")


class ServeSettings(Schema):
    """Serving"""

    listen: Text | None = define_setting(None, "HOST:PORT to listen on (default: the address's port).")
    timeout: Positive | None = define_setting(
        None, "Seconds after which a round continues without slow sites."
    )
    quorum: PositiveInt | None = define_setting(
        None, "Sites needed to continue after the timeout (default: a majority)."
    )
    distinct_classes: bool = define_setting(False, "The sites' class names all mean different classes.")


class SiteRuntimeSettings(Schema):
    """This site"""

    out: Text | None = define_setting(
        None, "Directory for state, log and final model (default: runs/site-NAME)."
    )
    model: Text | None = define_setting(None, "The run's model, if it is not built in.")
    method: Text | None = define_setting(None, "The run's method, if it is not built in.")
    init: Text | None = define_setting(
        None, "This site's directory of the run that this one starts from (default: found beside --out)."
    )
    device: Device = define_setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: Precision = define_setting("auto", "Of the training passes.")
    compile: bool = define_setting(False, "Compile the attack and the loss with torch.compile.")
    threads: ThreadCount | None = define_setting(None, "CPU threads.")


class DisclosureSettings(Schema):
    """What may leave this site. The coordinator overrules none of these."""

    allow_plain: bool = define_setting(False, "Send updates and counts without masks, if asked to.")
    least_sites: Annotated[int, Field(ge=2)] | None = define_setting(
        None, "The fewest sites that this one is summed with, itself included (default: 3, or 2 of 2)."
    )
    max_dp_epsilon: Positive | None = define_setting(
        None, "Take part only in private runs, up to this DP epsilon over all of them (at delta 1e-5)."
    )
    share_figures: bool = define_setting(False, "Let the coordinator see this site's own accuracy.")
    duplicate_check: bool = define_setting(
        True, "Take part in the encrypted search for duplicates across sites."
    )
    share_patient_ids: bool = define_setting(
        False,
        "Patient IDs mean the same person at all sites, so include them in that search if all sites do.",
    )
    roster: Fingerprint | None = define_setting(
        None, "Take part only under this fingerprint of the sites' keys; or show, to print it and stop."
    )
    identity: Text | None = define_setting(
        None, "This site's own key (default: NAME.identity by the invitation)."
    )


class SiteSettings(SiteRuntimeSettings, DisclosureSettings, DataSettings):
    """Everything that a site's operator decides."""

    may_lack_classes = True
    is_site = True


SECTIONS = (
    DataSettings,
    FederationSettings,
    MethodSettings,
    AggregatorSettings,
    SynthesisSettings,
    ModelSettings,
    DecisionSettings,
    PrivacySettings,
    PoisoningSettings,
    RunSettings,
)
# In a deployment, the coordinator sets these.
FORMAT_SETTINGS = {"image_size", "max_side", "channels", "window"}
SIMULATION_ONLY = {
    *(DataSettings.model_fields.keys() - FORMAT_SETTINGS),
    *(FederationSettings.model_fields.keys() - {"rounds", "participation", "sampling"}),
    "show_images",
    "poisoners",
    "poison",
}
