from django.db import models


class Item(models.Model):
    name = models.CharField(max_length=40, unique=True)
    count = models.IntegerField(default=0)
    parent = models.ForeignKey("self", null=True, on_delete=models.CASCADE)
    data = models.JSONField(null=True)
    at = models.DateTimeField(null=True)
