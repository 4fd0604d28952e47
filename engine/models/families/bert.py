"""The encoders: BERT, and RoBERTa under its several names."""

from creche.engine.models.families.family import EncoderFamily

BERT = EncoderFamily(classifier=("pooler.dense", "classifier"))

ROBERTA = EncoderFamily(classifier=("classifier.dense", "classifier.out_proj"), counts_from_padding=True)
